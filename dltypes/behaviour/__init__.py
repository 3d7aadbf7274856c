"""Hold a model's values to a contract's clauses: by its graph if that shows it, else by runs."""
