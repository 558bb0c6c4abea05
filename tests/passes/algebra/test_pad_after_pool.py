from tests.support import check, make_feed, parse


def test_a_pad_stays_after_a_pool_that_may_leave_no_pixel():
    text = """(float[1,2,T,4] x) => (float[1,2,?,?] y) {
        a = AveragePool<kernel_shape=[2,2]>(x) p = Pad(a, pads) y = AveragePool<kernel_shape=[2,2]>(p) }"""
    model = parse(text, {"pads": [0, 0, 1, 1, 0, 0, 1, 1]})
    assert "Pad" in check(model, feeds=[make_feed(model, T=size) for size in (1, 5)]).ops
