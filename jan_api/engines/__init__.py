"""The llama.cpp and MLX servers that the gateway starts and watches."""
