"""Our files against the usual export's: python -m tests.benchmarks.export [files command]"""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from keras_bn_export import export
from tests.benchmarks.networks import NETWORKS, RUNTIMES, build, data, usual_export
from tests.benchmarks.timing import geometric_mean, header, race, row, times

USUAL = """import sys, keras, numpy
model = keras.saving.load_model(sys.argv[1])
model(numpy.zeros((1, *model.input_shape[1:])))
model.export(sys.argv[2], format="onnx")"""


def files(scratch):
    columns = [
        f"{runtime}, {batch}" for runtime in RUNTIMES for batch in ("batch 1", "large batch")
    ]
    header("Speed-up over the usual export (our ms)", "Model", "Large batch", *columns)
    ratios = {runtime: [] for runtime in RUNTIMES}
    for name, (_, large) in NETWORKS.items():
        model, cells = build(name), []
        folders = {side: scratch / f"{name} {side}" for side in ("usual", "ours")}
        usual_export(model, folders["usual"])
        export(model, folders["ours"])
        for runtime, opener in RUNTIMES.items():
            runners = {side: opener(folder) for side, folder in folders.items()}
            for batch in (1, large):
                ms = race({side: on(data(model, batch, 1)) for side, on in runners.items()})
                ratios[runtime].append(ms["usual"] / ms["ours"])
                cells.append(f"{times(ratios[runtime][-1])} ({ms['ours']:.3g})")
        row(name, large, *cells)
    for runtime, found in ratios.items():
        print(f"\nGeometric mean, {runtime}: {geometric_mean(found)}")


def cost(*arguments):
    """Seconds and peak resident megabytes of a process."""
    start, peak = time.perf_counter(), 0
    process = subprocess.Popen(
        list(map(str, arguments)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    while process.poll() is None:
        # Linux's own high-water mark; getrusage would count the memory of this parent too.
        status = Path(f"/proc/{process.pid}/status").read_text()
        peak = max(
            [peak, *(int(line.split()[1]) for line in status.splitlines() if "VmHWM" in line)]
        )
        time.sleep(0.005)
    assert process.returncode == 0
    return time.perf_counter() - start, peak / 1024


def command(scratch):
    header("From a .keras file to ONNX", "Model", "Keras, s", "Ours, s", "Keras, MB", "Ours, MB")
    ours = Path(sys.executable).with_name("keras-bn")
    for name in ("MLP", "ResNet50"):
        build(name).save(path := scratch / "model.keras")
        rounds = [
            (
                *cost(sys.executable, "-c", USUAL, path, scratch / "usual.onnx"),
                *cost(ours, "export", path, "-o", scratch / "ours", "--format", "onnx"),
            )
            for _ in range(3)
        ]
        usual_s, usual_mb, our_s, our_mb = map(statistics.median, zip(*rounds, strict=True))
        row(name, usual_s, our_s, usual_mb, our_mb)
    print(
        f"\nkeras-bn --help: {statistics.median(cost(ours, '--help')[0] for _ in range(5)):.3f} s"
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for part in sys.argv[1:] or ["files", "command"]:
            globals()[part](Path(folder))
