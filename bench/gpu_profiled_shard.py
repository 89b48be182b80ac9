"""A shard like any other, but that SIGUSR1 starts torch's profiler in it, and SIGUSR2 stops it."""

import signal
import sys
from pathlib import Path
from typing import Any

# It answers each signal by making one of these files in the model's folder.
STARTED = "profile.started"
TRACE = "profile.json"


class _Profiler:
    """Signal handlers, which run on the shard's main thread. CUPTI sees the kernels of every thread."""

    def __init__(self, folder: Path, is_gpu: bool) -> None:
        self._folder = folder
        self._is_gpu = is_gpu

    def start(self, *_: Any) -> None:
        import torch  # not before, or the shard would skip what it does ahead of that import

        kinds = torch.profiler.ProfilerActivity
        if self._is_gpu:  # tracing the host's operations too would slow them, and so add idle time
            self._profiler = torch.profiler.profile(activities=[kinds.CUDA])
        else:
            all_threads = torch.profiler._ExperimentalConfig(profile_all_threads=True)
            self._profiler = torch.profiler.profile(activities=[kinds.CPU], experimental_config=all_threads)
        self._profiler.start()
        (self._folder / STARTED).touch()

    def stop(self, *_: Any) -> None:
        self._profiler.stop()
        unfinished = self._folder / f"unfinished-{TRACE}"
        self._profiler.export_chrome_trace(str(unfinished))
        unfinished.rename(self._folder / TRACE)


def main() -> None:
    from trifocal_shard.__main__ import main as serve

    profiler = _Profiler(Path(sys.argv[1]), is_gpu="--device=cuda" in sys.argv)
    signal.signal(signal.SIGUSR1, profiler.start)
    signal.signal(signal.SIGUSR2, profiler.stop)
    serve()


if __name__ == "__main__":
    main()
