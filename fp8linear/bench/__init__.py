"""Times a layer beside BF16 cuBLAS and whichever rivals are installed."""
