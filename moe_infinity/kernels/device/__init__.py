"""A GPU's kernels, in OpenAI's Triton language, and the code that launches them."""
