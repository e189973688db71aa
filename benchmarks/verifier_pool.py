"""The overhead of a custom verifier's process pool: `python benchmarks/verifier_pool.py COUNT...`."""

import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import batched

from d3gen.answers.custom_verifier import CustomVerifier, serialize_function
from d3gen.answers.verifier import VerificationInput

RESPONSE = "A step of the solution. " * 40 + r"So the answer is \boxed{7}."
TASK = VerificationInput(None, "A question. " * 20, b'{"question": "%b", "answer": "7"}' % (b"word " * 200))


def time_pool(count):
    source = serialize_function(lambda response, row: row["answer"] in response)
    start_time, start_cpu = time.perf_counter(), sum(os.times()[:4])
    with closing(CustomVerifier(source, 10, 8)) as verifier, ThreadPoolExecutor(8) as pool:
        for batch in batched(range(count), 2048):
            assert all(pool.map(lambda _: verifier.verify(RESPONSE, TASK).correct, batch))
    seconds, cpu_seconds = time.perf_counter() - start_time, sum(os.times()[:4]) - start_cpu
    print(f"{count:,} calls: {seconds:.1f} s, and {cpu_seconds:.1f} CPU seconds in all processes", flush=True)


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        time_pool(int(argument))
