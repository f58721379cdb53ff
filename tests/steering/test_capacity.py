from calibration_artifacts.profile import Profile
from groundsteer.steering import profile_loader
from groundsteer.steering.capacity import BufferCapacity
from tests.models import create_random_profile


def test_capacity_error_names_the_flag_for_unallocated_layers():
    capacity = BufferCapacity.from_profiles([create_random_profile("m", {"guard": [1]})]).with_reserve(2, [3])
    assert capacity.get_capacity_error(create_random_profile("m", {"revis": [1, 3], "guard": [3]})) is None
    assert "--profile-layers 0 2" in capacity.get_capacity_error(
        create_random_profile("m", {"vector": [0, 1, 2]})
    )


def test_profile_with_more_rules_than_the_buffers_is_rejected():
    capacity = BufferCapacity.from_profiles([create_random_profile("m", {"revis": [1]})])
    assert "more rules" in capacity.get_capacity_error(create_random_profile("m", {"guard": [1]}))


def test_reserved_capacity_fits_every_shipped_profile():
    for profile in map(Profile.load, profile_loader.list_shipped_paths()):
        assert (
            BufferCapacity.from_profiles([])
            .with_reserve(1, range(profile.metadata.model.num_layers))
            .get_capacity_error(profile)
            is None
        )
