"""The card, and all that is asked of CUDA through torch: memory, copies, events and graphs."""

import contextlib
import ctypes
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvgrove.backends.base import DeviceLost
from kvgrove.checks import refuse
from kvgrove.errors import Error, InvalidRequest
from kvgrove.models.settings import Unsupported

_OLDEST = 80  # The first with bf16 in its tensor cores.


class Card:
    """One NVIDIA card. All work goes to one stream, so calls take effect in their order."""

    def __init__(self, device: object) -> None:
        self.device = _find(device)
        facts = torch.cuda.get_device_properties(self.device)
        self.architecture: int = 10 * facts.major + facts.minor
        if self.architecture < _OLDEST:
            raise Unsupported(
                f"The {facts.name} is of generation sm_{self.architecture}, and the native backend "
                f"needs sm_{_OLDEST} (A100, RTX 30) or newer."
            )
        self.name: str = facts.name
        self.processors: int = facts.multi_processor_count
        self.shared_bytes: int = facts.shared_memory_per_block_optin
        self.total_bytes: int = facts.total_memory

    @contextlib.contextmanager
    def running(self, doing: str) -> Iterator[None]:
        """A block that works on this card. A full or a lost card raises an error of ours."""
        try:
            # A tensor from a caller's inference mode could not be written on the loop's thread.
            with self._selected(), torch.inference_mode(False):
                yield
        except RuntimeError as error:
            if not isinstance(error, torch.OutOfMemoryError) and "out of memory" not in str(error):
                self._check_alive(error)
                raise
            traceback.clear_frames(error.__traceback__)  # Or the error would keep the tensors.
            raise Error(
                f"The card {self.device} has no memory left for {doing}. Free what else is on it, "
                "or load with a smaller memory or chunk_size."
            ) from None

    def describe(self) -> dict[str, str]:
        """The card and the software that drives it."""
        return {
            "card": f"{self.name} (sm_{self.architecture}, {self.processors} SMs)",
            "driver": _driver_version(),
            "torch": f"{torch.__version__} for CUDA {torch.version.cuda}",
        }

    def free_bytes(self) -> int:
        self.return_memory()
        return int(torch.cuda.mem_get_info(self.device)[0])

    def return_memory(self) -> None:
        """Let other programs have what torch keeps for reuse."""
        torch.cuda.empty_cache()

    def upload(self, values: NDArray[Any], into: Tensor | None = None) -> Tensor:
        """Copy a small array to the card, without waiting for the steps before it."""
        staged = self._staged(torch.from_numpy(np.ascontiguousarray(values)))
        into = torch.empty_like(staged, device=self.device) if into is None else into
        return into.copy_(staged, non_blocking=True)

    def download(self, values: Tensor) -> NDArray[Any]:
        """A new array, which holds `values` once a later `mark` has been waited for."""
        found: NDArray[Any] = values.to("cpu", non_blocking=True, copy=True).numpy()
        return found

    def mark(self) -> Callable[[], object]:
        """A function that waits for all work so far."""
        event = torch.cuda.Event()
        event.record()
        wait: Callable[[], object] = event.synchronize
        return wait

    def capture(self, work: Callable[[], object]) -> Callable[[], object]:
        """Record the kernels that `work` launches, without running them. The result replays them.

        `work` must have run before, so that all is compiled, and must allocate nothing.
        """
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(torch.cuda.Stream(self.device)):
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                work()
            finally:
                graph.capture_end()
        replay: Callable[[], object] = graph.replay
        return replay

    def _check_alive(self, cause: RuntimeError) -> None:
        """After a fault such as an illegal access, CUDA fails every later call of the process."""
        try:
            with self._selected():
                self.mark()()
        except RuntimeError:
            reason = str(cause).partition("\n")[0]
            raise DeviceLost(
                f"The card {self.device} failed ({reason}), and this process cannot use it again. "
                "Restart the process. If the fault returns, load with backend='transformers', and "
                "report it with the output of `kvgrove doctor`."
            ) from cause

    @contextlib.contextmanager
    def _selected(self) -> Iterator[None]:
        stream = torch.cuda.default_stream(self.device)
        with torch.cuda.device(self.device), torch.cuda.stream(stream):
            yield

    def _staged(self, values: Tensor) -> Tensor:
        """torch reuses pinned memory only after the copies from it have ended."""
        return values.pin_memory()


def _driver_version() -> str:
    """As `nvidia-smi` gives it, or "unknown"."""
    version = ctypes.create_string_buffer(80)
    with contextlib.suppress(OSError):
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
        if nvml.nvmlInit_v2() == 0:
            nvml.nvmlSystemGetDriverVersion(version, len(version))
            nvml.nvmlShutdown()
    return version.value.decode() or "unknown"


def _find(device: object) -> torch.device:
    try:
        parsed = torch.device(device)
    except (TypeError, RuntimeError):
        raise refuse("device", device, "a torch device, such as 'cpu' or 'cuda:0'") from None
    if torch.version.hip is not None:
        raise Unsupported("The native backend has no kernels for AMD's cards.")
    if torch.version.cuda is None:
        raise InvalidRequest(
            f"The native backend cannot use device={str(device)!r}: torch {torch.__version__} was "
            "built without CUDA. Install a build with it, or use device='cpu'."
        )
    if not torch.cuda.is_available():
        raise InvalidRequest(
            f"The native backend cannot use device={str(device)!r}: torch finds no NVIDIA card "
            f"with a driver for CUDA {torch.version.cuda}. Check that `nvidia-smi` lists one and "
            "that CUDA_VISIBLE_DEVICES does not hide it, update the driver, or use device='cpu'."
        )
    index = torch.cuda.current_device() if parsed.index is None else parsed.index
    if index >= (count := torch.cuda.device_count()):
        raise refuse("device", device, f"a GPU from 'cuda:0' to 'cuda:{count - 1}'")
    return torch.device("cuda", index)
