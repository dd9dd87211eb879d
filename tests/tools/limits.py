"""What no chip could beat, from the vendor's nominal figures and not from the timing model's rates."""

CUBE_OPERATIONS = 8192  # A cycle, in float16. Operands of 8 bits have twice as many, and of 4 bits four times.
VECTOR_ELEMENTS = 128
HBM_BYTES = 1.8e6  # A microsecond.
L2_BYTES = 7e6


def assert_possible(profile, *, bits=16):
    target = profile.target
    for launch in profile.timeline:
        running = launch.time_us - launch.overhead_us
        cycles = running * target.clock_mhz
        assert launch.operations.get("M", 0) <= CUBE_OPERATIONS * 16 / bits * target.cube_cores * cycles
        assert launch.operations.get("V", 0) <= VECTOR_ELEMENTS * target.vector_cores * cycles
        assert launch.hbm_bytes <= HBM_BYTES * running
        assert launch.gm_bytes <= L2_BYTES * running
