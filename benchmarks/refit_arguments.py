"""The command line of the scripts that refit one part of a profile."""

import argparse
from pathlib import Path

from calibration_artifacts.profile import Profile
from groundsteer.cli import options


def parse_refit_arguments():
    """Return the arguments and the profile that they name. `args.model` is the profile's model."""
    parser = argparse.ArgumentParser()
    parser.add_argument("profile", type=Path)
    parser.add_argument("-o", "--output", type=Path, required=True)
    options.add_image_options(parser)
    options.add_engine_options(parser)
    args = parser.parse_args()
    profile = Profile.load(args.profile)
    args.model = profile.metadata.model.name
    return args, profile
