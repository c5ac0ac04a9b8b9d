"""Calls that overlap in threads leave the process as they found it."""

import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import threadpoolctl

import ppl
from ppl import distributions as dist
from ppl._utils.blas import one_blas_thread
from ppl._utils.warnings import warnings_ignored


def test_warnings_that_one_thread_ignores_are_still_shown_in_others_and_afterwards():
    first_in, second_in, first_out = (threading.Event() for _ in range(3))

    def overlap(entered, may_leave):
        with warnings_ignored():
            entered.set()
            may_leave.wait(20)
            warnings.warn("hidden", stacklevel=1)

    with warnings.catch_warnings(record=True, action="always") as shown, ThreadPoolExecutor(2) as pool:
        first = pool.submit(overlap, first_in, second_in)
        first_in.wait(20)
        warnings.warn("meanwhile", stacklevel=1)
        second = pool.submit(overlap, second_in, first_out)
        first.result()
        first_out.set()
        second.result()
        warnings.warn("afterwards", stacklevel=1)
    assert [str(each.message) for each in shown] == ["meanwhile", "afterwards"]


def test_blas_has_its_threads_back_after_fits_that_overlap():
    first_in, second_in, first_out = (threading.Event() for _ in range(3))

    def threads():
        return [each["num_threads"] for each in threadpoolctl.threadpool_info() if each["user_api"] == "blas"]

    def overlap(entered, may_leave):
        with one_blas_thread():
            entered.set()
            may_leave.wait(20)
            return threads()

    before = threads()
    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(overlap, first_in, second_in)
        first_in.wait(20)
        second = pool.submit(overlap, second_in, first_out)
        first.result()
        first_out.set()
        assert set(second.result()) <= {1}
        assert threads() == before


def test_a_filter_that_another_library_leaves_on_in_overlapping_calls_is_taken_off():
    first_in, second_in, first_out = (threading.Event() for _ in range(3))

    @ppl.model
    def waiting(entered, may_leave, action):
        if not entered.is_set():
            with warnings.catch_warnings(action=action):  # as ArviZ and pandas do
                entered.set()
                may_leave.wait(20)
        ppl.param("a", dist.Normal(0, 1))

    with warnings.catch_warnings(record=True, action="always") as shown, ThreadPoolExecutor(2) as pool:
        first = pool.submit(ppl.prior_predictive, waiting(first_in, second_in, "ignore"))
        first_in.wait(20)
        second = pool.submit(ppl.prior_predictive, waiting(second_in, first_out, None))
        first.result()
        first_out.set()
        second.result()
        warnings.warn("afterwards", stacklevel=1)
    assert "afterwards" in [str(each.message) for each in shown]
