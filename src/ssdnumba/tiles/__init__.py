"""What kernels are built from: tiles, fragments, products, rings and scans."""
