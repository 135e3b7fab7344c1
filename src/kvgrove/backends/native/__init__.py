"""The backend of our own CPU kernels."""

from kvgrove.backends.native.backend import NativeBackend, NativeModel

__all__ = ["NativeBackend", "NativeModel"]
