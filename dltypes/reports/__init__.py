"""A report as text, GitHub annotations, SARIF or HTML."""
