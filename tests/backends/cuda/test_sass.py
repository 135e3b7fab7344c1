"""The reader of machine code finds a write to a running wgmma's registers, and only that."""

import pytest

from tests.support import sass


def loop(*body):
    lines = [*body, "@P0 BRA 0x0", "EXIT"]
    return sass.parse("\n".join(f"/*{16 * at:04x}*/ {line} ;" for at, line in enumerate(lines)))


@pytest.mark.parametrize(("pending", "found"), [(0, set()), (1, {40, 41, 42, 43})])
def test_a_loop_that_refills_an_operand(pending, found):
    code = loop(
        "LDSM.16.M88.4 R40, [R2]",
        "HGMMA.64x16x16.F32.BF16 R24, R40, gdesc[UR4], R24, gsb0",
        "IADD3 R2, R2, 0x10, RZ",
        f"WARPGROUP.DEPBAR.LE gsb0, {pending:#x}",
    )

    assert sass.overwritten_registers(code) == found


def test_a_sum_that_is_changed_before_the_wait():
    code = loop(
        "HGMMA.64x16x16.F32.BF16 R24, gdesc[UR4], R24, gsb0",
        "FMUL R31, R31, R5",
        "FMUL R32, R32, R5",
        "WARPGROUP.DEPBAR.LE gsb0, 0x0",
    )

    assert sass.overwritten_registers(code) == {31}
