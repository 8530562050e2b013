"""What int8 calibration saves and costs, on a real face detector and real photos."""

import json
import subprocess
import sys
from pathlib import Path

from benchmarks.harness import Row

CORPUS = Path(__file__).resolve().parents[2] / "shared" / "corpus"


def run(folder):
    if not CORPUS.exists():
        return
    config = Path(folder, "ultraface.json")
    photos = {"format": "RGB", "mean": [127], "normal": [1 / 128], "path": str(CORPUS / "images")}
    config.write_text(json.dumps({**photos, "width": 320, "height": 240}))
    for format_, least_ratio, least_snr in (("mnn", 3.2, 15), ("onnx", 2.7, 35)):
        source = CORPUS / format_ / f"ultraface_RFB-320.{format_}"
        target = Path(folder, f"ultraface_int8.{format_}")
        command = [sys.executable, "-m", "modelfmt", "quantize", source, target, config, "--json"]
        outputs = json.loads(subprocess.check_output(command))["outputs"]
        ratio = source.stat().st_size / target.stat().st_size
        snr = min(output["snr_db"] for output in outputs)
        details = "{name} {snr_db:.1f} dB, centered cosine {centered_cosine:.3f}"
        yield Row(
            f"quantize ultraface_RFB-320 as {format_.upper()}",
            f"≥ {least_ratio}x smaller, SNR ≥ {least_snr} dB",
            f"{ratio:.2f}x, {snr:.1f} dB",
            ratio >= least_ratio and snr >= least_snr,
            "; ".join(details.format(**output) for output in outputs),
        )
