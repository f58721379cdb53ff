"""`groundsteer profile list` and `show`."""

import argparse
from pathlib import Path

from groundsteer.cli import options, vectors
from groundsteer.reports import profile_summary


def register_command(subparsers: options.Subparsers) -> None:
    profile_parser = subparsers.add_parser("profile", help="list, show, train, import or export profiles")
    actions = profile_parser.add_subparsers(required=True, metavar="ACTION")
    parser = actions.add_parser("list", help="list the shipped profiles, or those in a directory")
    parser.add_argument("directory", type=Path, nargs="?", help="default: the shipped profiles")
    parser.set_defaults(run=list_profiles)

    parser = actions.add_parser("show", help="print a profile's methods, recommendation and evidence")
    parser.add_argument(
        "profile", help="a file, a shipped profile's name or model, or OWNER/REPO[/FILE] on Hugging Face"
    )
    parser.add_argument("--json", action="store_true", help="print the stored metadata as JSON")
    parser.set_defaults(run=show_profile)
    vectors.register_commands(actions)


def list_profiles(args: argparse.Namespace) -> None:
    """Print each profile in the directory, and the error for each invalid file."""
    from calibration_artifacts.profile import SHIPPED_PROFILE_DIRECTORY
    from groundsteer.steering.profile_directory import ProfileDirectory

    directory = ProfileDirectory(args.directory or SHIPPED_PROFILE_DIRECTORY, lambda path, profile: None)
    directory.scan()
    profile_summary.print_profile_list(directory.profiles, directory.file_errors)


def show_profile(args: argparse.Namespace) -> None:
    """Print a summary of the profile, or its metadata with --json."""
    from calibration_artifacts.profile import Profile
    from groundsteer.steering.profile_loader import locate_profile

    profile = Profile.load(locate_profile(args.profile))
    if args.json:
        print(profile.metadata.model_dump_json(indent=1))
    else:
        profile_summary.print_profile(profile)
