"""The dltypes adapter for LiteRT, as a deployment target."""
