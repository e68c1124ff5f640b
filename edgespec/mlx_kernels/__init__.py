"""One function per operation, each choosing among Metal, the native CPU kernels and plain MLX."""
