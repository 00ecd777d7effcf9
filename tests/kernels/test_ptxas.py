from mlpfuse.backends.triton.ptxas import mended

PTX = """
cvt.u64.u32 %rd1, %r7;
or.b64 %rd2, %rd1, 4611686293305294848;
add.s64 %rd3, %rd1, -9223371899415822334;
add.s64 %rd4, %rd1, 4096;
ld.global.b32 %r1, [%rd4];
wgmma.mma_async.sync.aligned.m64n16k16.f32.f16.f16 {%r2}, %rd2, %rd3, 1, 1, 1;
wgmma.wait_group.sync.aligned 4;
"""


def test_descriptors_are_built_from_halves_and_other_sums_are_kept():
    lines = mended(PTX).splitlines()
    assert "or.b32 low, low, 0; mov.b64 %rd2, {low, 1073741888};" in lines[2]
    assert "add.u32 low, low, 2; mov.b64 %rd3, {low, 2147483680};" in lines[3]
    assert lines[4:7] == PTX.splitlines()[4:7]


def test_waits_are_made_complete():
    assert mended(PTX).splitlines()[-1] == "wgmma.wait_group.sync.aligned 0;"
