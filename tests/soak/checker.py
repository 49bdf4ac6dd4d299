"""Judges a soak by the workers' records and the operating system.

What MOP says of itself, in its log or of a run's status, can fail a soak but never pass one.
"""

from soak.checks import compute, data, enough, processes, runs

CHECKS = (
    runs.every_accepted_run_ended,
    runs.every_join_had_its_parts_results,
    runs.batches_kept_their_items_apart,
    runs.nothing_began_after_its_cancel,
    runs.every_step_resumed_from_its_checkpoint,
    runs.no_deploy_spoiled_a_program,
    data.every_acknowledged_write_is_there,
    data.every_caller_got_its_own_answer,
    data.large_values_came_back_whole,
    data.a_full_disk_only_refused_and_passed,
    compute.replicas_came_from_their_template,
    compute.the_replicas_followed_the_work,
    processes.no_cron_slot_ran_twice,
    processes.no_replica_had_two_live_processes,
    processes.no_process_is_left,
    processes.a_death_in_the_start_ended_mop,
    processes.no_old_code_outlived_a_deploy,
    processes.the_parent_stayed_level,
    processes.no_internal_error_was_logged,
    enough.enough_happened,
)


def problems(evidence):
    """By the name of each check that failed."""
    return {check.__name__: found for check in CHECKS if (found := list(check(evidence)))}
