"""What no chip could beat, from the vendor's nominal figures and not from the timing model's rates."""

CUBE_OPERATIONS = 8192  # A cycle, in float16. int8 has twice as many.
VECTOR_ELEMENTS = 128
HBM_BYTES = 1.8e6  # A microsecond.
L2_BYTES = 7e6


def assert_possible(profile, *, int8=False):
    target = profile.target
    for launch in profile.timeline:
        running = launch.time_us - launch.overhead_us
        cycles = running * target.clock_mhz
        assert launch.operations.get("M", 0) <= CUBE_OPERATIONS * (1 + int8) * target.cube_cores * cycles
        assert launch.operations.get("V", 0) <= VECTOR_ELEMENTS * target.vector_cores * cycles
        assert launch.hbm_bytes <= HBM_BYTES * running
        assert launch.gm_bytes <= L2_BYTES * running
