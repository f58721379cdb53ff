"""The selection of `mm_processor_kwargs` from the profile and the device."""

from unittest.mock import Mock

import pytest

from calibration_artifacts.profile import Profile
from groundsteer import DEFAULT_MODEL
from groundsteer.steering import profile_loader
from groundsteer.vllm_adapter import config


@pytest.mark.parametrize("on_cpu", [True, False])
def test_single_tile_default_applies_only_on_cpu_and_is_logged(monkeypatch, on_cpu):
    for module in (config, profile_loader):
        monkeypatch.setattr(module, "logger", Mock())
    model_info = Profile.load(path := profile_loader.find_shipped_path(DEFAULT_MODEL)).metadata.model
    single_tile_kwargs = config.get_single_tile_kwargs(DEFAULT_MODEL)
    selected_kwargs = config.select_preprocessing(model_info.preprocessing, single_tile_kwargs, on_cpu)
    assert selected_kwargs == ({"size": {"longest_edge": 512}} if on_cpu else None)
    assert ("--mm-processor-kwargs" in str(config.logger.info.call_args)) == on_cpu
    assert ("fitted on one tile" in str(config.logger.warning.call_args)) != on_cpu
    for processor_kwargs, expects_warning in (
        (selected_kwargs or {}, False),
        ({"size": {"longest_edge": 1024}}, True),
    ):
        profile_loader.check_compatibility(
            path,
            Profile.load(path),
            model_info.model_copy(update={"preprocessing": processor_kwargs}),
            single_tile_kwargs,
        )
        assert profile_loader.logger.warning.called == expects_warning


@pytest.mark.parametrize("on_cpu", [True, False])
def test_custom_calibration_preprocessing_is_preserved(on_cpu):
    profile_kwargs = {"size": {"longest_edge": 1024}}
    assert (
        config.select_preprocessing(profile_kwargs, {"size": {"longest_edge": 512}}, on_cpu) == profile_kwargs
    )
