"""Quantized model files: GGUF, and ComfyUI's int8, NVFP4, MXFP8 and mixed files."""
