import threading

from shoal.core.futures import run_in_thread
from shoal.core.threads import internal_thread_ids, mark_as_user_thread, start_thread


def test_a_thread_is_internal_except_in_user_code_and_after_its_exit():
    def record_is_internal():
        is_internal_flags.append(threading.get_ident() in internal_thread_ids)
        with mark_as_user_thread():
            is_internal_flags.append(threading.get_ident() in internal_thread_ids)
        is_internal_flags.append(threading.get_ident() in internal_thread_ids)

    is_internal_flags = []
    (thread := start_thread("test", record_is_internal)).join()
    assert is_internal_flags == [True, False, True] and thread.ident not in internal_thread_ids


def test_the_future_of_a_thread_has_its_result_or_its_exception():
    assert run_in_thread("test", lambda: threading.current_thread().name).result() == "shoal test"
    assert isinstance(run_in_thread("test", lambda: 1 / 0).exception(), ZeroDivisionError)
