"""The dltypes adapter for TVM, as a deployment target."""
