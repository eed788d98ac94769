"""The names of a mesh's axes."""

DATA = "data"
EXPERT = "expert"
MODEL = "model"
SERVING_AXES = (DATA, EXPERT, MODEL)

# MaxText's trainer calls the tensor axis `tensor`, its vLLM mesh `model`, and Tunix `tp`.
TENSOR_AXES = ("tensor", MODEL, "tp")
