"""Models in their publishers' single files, as ComfyUI keeps them."""
