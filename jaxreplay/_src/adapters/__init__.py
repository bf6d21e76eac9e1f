"""Steps from env libraries that are written in JAX, or that reset by themselves."""
