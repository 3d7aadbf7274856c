"""SavedModels and TensorFlow checkpoints."""
