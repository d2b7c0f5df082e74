def test_the_audit_hook_is_silent_while_python_exits(tmp_path, run_python, script):
    code = """
        import os, sys
        from procfeatures.hashing import opened_files

        class Late:
            def __del__(self, audit=sys.audit):
                audit("late")

        with opened_files.files_opened():
            pass
        # Python clears the modules that are still in use last, and in the reverse order of their import.
        sys.kept = os, opened_files
        os.late = Late()
    """
    assert "audit hook" not in run_python(script(tmp_path, code)).stderr
