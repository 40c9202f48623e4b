"""Interleaved timing and Markdown tables, shared by the benchmarks."""

import statistics
import time


def race(contenders, seconds=2.0, rounds=15):
    """The median milliseconds per call of each function, taking turns so that noise hits all."""
    calls = {}
    for name, function in contenders.items():
        function()
        function()
        start = time.perf_counter()
        function()
        share = seconds / rounds / len(contenders)
        calls[name] = max(1, round(share / (time.perf_counter() - start)))
    times = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, function in contenders.items():
            # Thread pools spin for a while after their last job; let the previous one rest.
            time.sleep(0.015)
            function()
            start = time.perf_counter()
            for _ in range(calls[name]):
                function()
            times[name].append((time.perf_counter() - start) / calls[name] * 1e3)
    return {name: statistics.median(values) for name, values in times.items()}


def header(title, *columns):
    print(f"\n{title}\n")
    row(*columns)
    row(*["---"] * len(columns))


def row(*cells):
    texts = [f"{cell:.3g}" if isinstance(cell, float) and cell < 1e3 else cell for cell in cells]
    texts = [f"{text:.0f}" if isinstance(text, float) else str(text) for text in texts]
    print("| " + " | ".join(texts) + " |", flush=True)


def times(ratio):
    return f"{ratio:.2f}x"


def geometric_mean(ratios):
    return times(statistics.geometric_mean(ratios))
