"""The `tcgen05` kernel of csrc/sm100, for data-centre Blackwell."""
