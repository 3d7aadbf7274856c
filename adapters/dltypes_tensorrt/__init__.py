"""What TensorRT takes, by its published operator list. TensorRT itself is never loaded."""
