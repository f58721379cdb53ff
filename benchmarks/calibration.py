"""How `calibrate`'s time and memory grow with the number of images, on a tiny model.

python -m benchmarks.calibration [IMAGE_COUNT ...]
"""

import os
import sys
import tempfile
from pathlib import Path

from tests import models
from tests.servers import SERVE_COMMAND
from tests.tiny import SMALL_ENGINE_FLAGS, THUMBNAILS


def measure_calibration(model, directory, image_count):
    (image_directory := directory / f"images-{image_count}").mkdir()
    for index in range(image_count):
        THUMBNAILS[index % 3].rotate(360 * index / image_count).save(image_directory / f"{index}.png")
    output_path = directory / f"{image_count}.safetensors"
    command = [
        *SERVE_COMMAND[:-1],
        "calibrate",
        model,
        "--images",
        image_directory,
        "-o",
        output_path,
        *SMALL_ENGINE_FLAGS,
    ]
    _, status, usage = os.wait4(os.posix_spawn(command[0], command, os.environ), 0)
    assert status == 0
    minutes, gigabytes = (usage.ru_utime + usage.ru_stime) / 60, usage.ru_maxrss * 1024 / 1e9
    print(f"{image_count} images: {minutes:.1f} min of CPU time, {gigabytes:.1f} GB peak RSS", flush=True)


with tempfile.TemporaryDirectory() as work_directory:
    model = models.save_small_vocabulary_model(Path(work_directory, "tiny"))
    for image_count in map(int, sys.argv[1:] or (300, 3000)):
        measure_calibration(model, Path(work_directory), image_count)
