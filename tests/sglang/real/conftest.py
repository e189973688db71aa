import os
from pathlib import Path

# For the processes that the tests start.
os.environ["PYTHONPATH"] = str(Path(__file__).parent / "shims")
os.environ["SGLANG_USE_CPU_ENGINE"] = "1"
os.environ["TORCHDYNAMO_DISABLE"] = "1"
os.environ["SGLANG_CPU_OMP_THREADS_BIND"] = "0|0"  # or it would want a NUMA node for each of two ranks
os.environ["SGLANG_NCCL_SO_PATH"] = os.devnull  # it would use NCCL between CPU ranks too, if that loaded
