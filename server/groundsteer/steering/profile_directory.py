"""Tracks the profile files in a directory."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from stat import S_ISREG

from calibration_artifacts.profile import Profile, ProfileError

SUFFIX = ".safetensors"
# Far larger than any profile, and smaller than most model weight files, which have the same suffix.
MAX_BYTES = 128 << 20


@dataclass
class ProfileDirectory:
    path: Path
    # Raises ProfileError for a profile that does not fit the model.
    check: Callable[[Path, Profile], None]
    # By name: the last valid version of each file, and an error message if its current version is invalid.
    profiles: dict[str, Profile] = field(default_factory=dict)
    file_errors: dict[str, str] = field(default_factory=dict)
    _file_signatures: dict[str, tuple[int, ...]] = field(default_factory=dict)

    def scan(self) -> None:
        """Load new and changed files. If listing the directory fails, raise OSError and change nothing."""
        paths = {
            os.fsencode(path.stem).decode(errors="replace"): path
            for path in sorted(self.path.iterdir())
            # Kubernetes, rsync and editors start the names of temporary files with a dot.
            if path.suffix.lower() == SUFFIX and not path.name.startswith(".")
        }
        for mapping in (self.profiles, self.file_errors, self._file_signatures):
            for name in mapping.keys() - paths.keys():
                del mapping[name]
        for name, path in paths.items():
            try:
                self._read_if_changed(name, path)
            except ProfileError as error:
                self.file_errors[name] = error.reason
            except OSError as error:
                self.file_errors[name] = str(error.strerror)
                self._file_signatures.pop(name, None)

    def _read_if_changed(self, name: str, path: Path) -> None:
        # stat() follows symbolic links, which Kubernetes uses to swap a volume's files.
        file_stat = path.stat()
        signature = file_stat.st_ino, file_stat.st_size, file_stat.st_mtime_ns, file_stat.st_ctime_ns
        if self._file_signatures.get(name) == signature:
            return
        self._file_signatures[name] = signature
        if not S_ISREG(file_stat.st_mode) or file_stat.st_size > MAX_BYTES:
            raise ProfileError(f"it is not a file of at most {MAX_BYTES >> 20} MB")
        profile = Profile.from_bytes(path.read_bytes())
        self.check(path, profile)
        self.profiles[name] = profile
        self.file_errors.pop(name, None)
