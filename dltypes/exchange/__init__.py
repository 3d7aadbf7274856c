"""Move tensors between frameworks, devices and dtypes."""
