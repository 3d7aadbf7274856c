- id: dltypes
  name: dltypes check
  description: Check the models that [tool.dltypes] in pyproject.toml lists.
  entry: dltypes check
  language: python
  # A changed contract can break a model that has not changed, so every model is checked.
  pass_filenames: false
  files: \.(onnx|onnx_data|data|pt2|jaxexp|pb|keras|tflite|safetensors|gguf|npz|npy|toml|json|pbtxt)$
