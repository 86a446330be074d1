//! Tasks, gangs, arrays and a service on three test hosts, while a seed breaks things around them.
//!
//! `BERTH_SOAK_SEED` and `BERTH_SOAK_MINUTES` choose the round. The seed decides what is done, and not how it interleaves.

mod audit;
mod faults;
mod leftovers;
mod work;

mod hosts {
    use std::{
        sync::atomic::{AtomicBool, Ordering::Relaxed},
        time::Duration,
    };

    use fastrand::Rng;
    use serde_json::json;

    use super::{audit, faults, leftovers::Holdings, work};
    use crate::support::{disk::SmallDisk, gpus, lab::Lab};

    const FAKE_GPUS: &str = "mkdir /run/nvml /etc/systemd/system/berth-shim.service.d
        printf '[Service]\\nEnvironment=BERTH_NVML_LIBRARY=/shared/nvml.so FAKE_NVML_GPUS=2 FAKE_NVML_STATE=/run/nvml\\n' \
            >/etc/systemd/system/berth-shim.service.d/gpus.conf";
    const SMALL_DISK: &str = "mkdir /var/lib/berth-shim; mount -t tmpfs -o size=2g berth-test /var/lib/berth-shim";

    fn setting(name: &str) -> u64 {
        std::env::var(name).map_or(0, |number| number.parse().unwrap())
    }

    #[test]
    fn every_run_ends_rightly_and_nothing_leaks() {
        let (seed, length) = (setting("BERTH_SOAK_SEED"), Duration::from_secs(60 * setting("BERTH_SOAK_MINUTES")));
        let (lab, mut random) = (Lab::new(), Rng::with_seed(seed));
        let (hosts, disk) = (lab.hosts::<3>(), SmallDisk::under(&lab.berth, "256m"));
        std::fs::copy(gpus::library(), lab.berth.out.join("nvml.so")).unwrap();
        hosts.iter().for_each(|host| drop(host.run(&format!("{FAKE_GPUS}\n{SMALL_DISK}"))));
        let link = if seed % 2 == 0 { "tls" } else { "ssh" };
        let addresses = json!(hosts.each_ref().map(|host| &host.ip));
        lab.apply(addresses, json!({"link": link, "host_jobs": true, "placement": "cluster"})).exits(0);
        // Setting a host up asks for more room than is worth filling.
        hosts.iter().for_each(|host| drop(host.run("mount -o remount,size=400m /var/lib/berth-shim")));

        let mut orders = work::one_of_each(&lab, &mut random);
        work::await_endings(&lab, &orders);
        let before = Holdings::at_rest(&lab, &hosts);

        work::start_service(&lab);
        let (is_over, mut of_work) = (AtomicBool::new(false), random.fork());
        let blows = std::thread::scope(|scope| {
            let submitted = scope.spawn(|| work::keep_submitting(&lab, &mut of_work, &is_over));
            let blows = scope.spawn(|| faults::inflict(&lab, &hosts, &disk, &mut random, length)).join();
            is_over.store(true, Relaxed);
            orders.extend(submitted.join().unwrap());
            blows.unwrap()
        });

        work::await_endings(&lab, &orders);
        work::call_and_stop_service(&lab);
        audit::check(&lab.berth, &orders, &blows);
        before.check_against(&Holdings::at_rest(&lab, &hosts));
    }
}
