"""Which dtype an op returns in each framework: rules, their probes, and the audit of real code."""
