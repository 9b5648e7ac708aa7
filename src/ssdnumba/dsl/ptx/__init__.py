"""One Python function per PTX instruction. The only package that knows llvmlite."""
