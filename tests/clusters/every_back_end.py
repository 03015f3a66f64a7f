"""The tests that hold on every back end, to be mixed into a ClusterCase."""

import json

from awkward_values import as_arguments, as_params, awkward_values
from cluster_case import JOB, PSERVERS, TRAINERS


class EveryBackEnd:
    # Where the back end's launch() puts each process.
    pserver_hosts = trainer_hosts = ()
    takes_only_utf8 = False

    def address_of(self, name):
        return self.network.names[name]

    def test_trains_to_the_bits_of_a_local_run(self):
        output = self.finish(self.launch(*JOB, "--", *self.trainer))
        self.assertIn("trainer 0: step: 200/200", output)
        self.assert_local_bits()

    def test_parameters_arrive_byte_for_byte(self):
        values = awkward_values(self.takes_only_utf8)
        both = {f"key_{index}": value for index, value in enumerate(values)}
        for_pservers = {"key_1": values[7], "only_pservers": values[8]}
        for_trainers = {"only_trainers": values[9], "key_0": values[11]}
        pservers, trainers = self.record(
            *("--params", as_params(both)),
            *("--pserver-params", as_params(for_pservers)),
            *("--trainer-params", as_params(for_trainers)),
            *("--env", "AWKWARD=" + "".join(values)),
        )
        for records, own in ((pservers, for_pservers), (trainers, for_trainers)):
            for record in records:
                self.assertEqual(record.arguments, as_arguments(both | own))
                self.assertEqual(record.variables["AWKWARD"], "".join(values))

    def test_each_process_gets_its_place_in_the_job(self):
        pservers, trainers = self.record()
        endpoints = [f"{p.variables['POD_IP']}:{p.variables['PADDLE_PORT']}" for p in pservers]
        self.assertEqual(len(set(endpoints)), PSERVERS)
        for role, index_variable, records, hosts in (
            ("PSERVER", "BLOCKMAP_PSERVER_ID", pservers, self.pserver_hosts),
            ("TRAINER", "PADDLE_TRAINER_ID", trainers, self.trainer_hosts),
        ):
            self.assertEqual(tuple(record.host for record in records), hosts)
            for index, record in enumerate(records):
                expected = {
                    "TRAINING_ROLE": role,
                    "PADDLE_PSERVERS_IP_PORT_LIST": ",".join(endpoints),
                    "PADDLE_TRAINERS_NUM": str(TRAINERS),
                    "POD_IP": self.address_of(record.host),
                    "BLOCKMAP_PSERVER_ID": None,
                    "PADDLE_TRAINER_ID": None,
                    index_variable: str(index),
                    "LOCAL_RANK": str(hosts[:index].count(record.host)),
                }
                self.assertEqual({name: record.variables.get(name) for name in expected}, expected)
        machines = list(dict.fromkeys(self.trainer_hosts))
        for rank, record in enumerate(trainers):
            expected = {
                "RANK": str(rank),
                "WORLD_SIZE": str(TRAINERS),
                "LOCAL_WORLD_SIZE": str(self.trainer_hosts.count(record.host)),
                "GROUP_RANK": str(machines.index(record.host)),
                "GROUP_WORLD_SIZE": str(len(machines)),
                "MASTER_ADDR": self.address_of(machines[0]),
                "MASTER_PORT": trainers[0].variables["MASTER_PORT"],
            }
            self.assertEqual({name: record.variables.get(name) for name in expected}, expected)

    def test_a_failing_trainer_gives_its_status_and_the_end_of_its_log(self):
        cue = self.shared / "cue"
        wrapper = [self.shared / "with_daemon", self.shared / "fail_on_cue", cue]
        job = self.launch_and_hold(wrapper=wrapper)
        cue.touch()
        # The others cannot finish without trainer 1, which is cut short long before it could.
        job.wait_for(self.brake.creep_until(lambda: job.status() is not None), "the failure")
        self.assertIn("the last words of trainer 1", self.finish(job, 7))
        self.assertFalse(self.weights.exists())

    def test_a_killed_pserver_is_made_good_from_a_checkpoint(self):
        job = self.launch_and_hold("--max-restarts", 1)
        self.find_process("pserver", "--index=1").kill()
        self.assert_resumes_to_local_bits(job)


class EverySupervisedBackEnd(EveryBackEnd):
    """Those on which one `launch` watches the whole job."""

    # Tells the supervisor from the other tasks, if there are any.
    rank_variable = ""

    def test_all_logs_reach_the_log_folder(self):
        self.finish(self.launch(*JOB, "--", self.shared / "with_daemon", *self.trainer))
        for index in range(PSERVERS):
            log = self.at_home("cat", f"log/serverlog.{index}")
            self.assertIn(f"pserver {index}: step: 200,", log)
        for index in range(TRAINERS):
            log = self.at_home("cat", f"log/workerlog.{index}")
            self.assertIn(f"trainer {index}: step: 200/200", log)
        self.assertEqual(json.loads(self.at_home("cat", "log/job.json"))["exit_status"], 0)

    def test_a_killed_supervisor_leaves_nothing_on_any_host(self):
        job = self.launch_and_hold(wrapper=[self.shared / "with_daemon"])
        (supervisor,) = (
            process
            for process in self.network.leftovers()
            if process.arguments[1:2] == ["launch"]
            and (not self.rank_variable or f"{self.rank_variable}=0" in process.variables())
        )
        supervisor.kill()
        self.assertNotEqual(job.wait().status, 0)
        self.assert_nothing_is_left()
