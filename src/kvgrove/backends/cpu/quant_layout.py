"""The panels of quantised weights are described in `kvgrove.backends.quant_layout`."""

from kvgrove.backends.quant_layout import dequantize

__all__ = ["dequantize"]
