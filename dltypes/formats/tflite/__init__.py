"""TFLite (LiteRT) models. The slot numbers are those of its schema.fbs."""
