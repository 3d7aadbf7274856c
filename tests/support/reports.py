"""What tests read of a report."""


def codes(report):
    return [finding.code for finding in report.findings]
