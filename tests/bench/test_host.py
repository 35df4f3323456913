from bench.studies import host


def test_fastlin_launches_fewer_kernels_than_either_rival():
    narrow = host.Job("GPT-2", lambda _: host.JOBS["gpt2"].build(True))
    ours, *rivals = host.measure(narrow, repeats=1)
    assert [row["side"] for row in rivals] == ["usual", "expert"]
    assert 0 < ours["launches"] < min(row["launches"] for row in rivals)
