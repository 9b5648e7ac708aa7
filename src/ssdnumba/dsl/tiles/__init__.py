"""What kernels are built from: tiles, fragments, products, pipelines and scans."""
