//! Keeps guests that grow together from running the host out of memory.
//!
//! Putting a sandbox to sleep turns its private memory into layers. When it wakes, those are clean
//! page cache, which the host can drop. So guests make progress even if they never all fit.

use std::{
    cmp::Reverse,
    collections::{HashMap, HashSet, VecDeque},
    time::Duration,
};

use coppice_proto::{
    Reason,
    internal::{MeasureRequest, Use},
};
use futures::FutureExt;
use tokio::{task::JoinSet, time::sleep};
use tonic::Result;

use crate::{Node, memory::Pressure};

const INTERVAL: Duration = Duration::from_millis(50);
/// Storing a sandbox that holds less frees too little for the trouble.
const WORTH_STORING_BYTES: u64 = 16 << 20;
/// In one interval.
const BUSY_CPU_TICKS: u64 = 2;

#[derive(Default)]
struct Relief {
    cpu_ticks: HashMap<String, u64>,
    /// Being put to sleep.
    leaving: HashSet<String>,
    departures: JoinSet<(String, Result<bool>)>,
    /// Standing still.
    held: HashSet<String>,
    /// Asleep for lack of memory, and woken in this order.
    displaced: VecDeque<String>,
    returns: JoinSet<(String, Result<()>)>,
}

impl Node {
    pub(crate) async fn keep_within_budget(self) {
        let mut relief = Relief::default();
        while self.stopping.run_until_cancelled(sleep(INTERVAL)).await.is_some() {
            relief.collect();
            if let Err(error) = relief.act(&self).await {
                tracing::debug!("watching memory: {}", error.message());
            }
        }
    }
}

impl Relief {
    async fn act(&mut self, node: &Node) -> Result<()> {
        let budget = &node.admission.budget;
        let mut uses = Vec::new();
        if budget.is_partial || !budget.is_at_ease() {
            uses = node.keeper().measure(MeasureRequest {}).await?.into_inner().machines;
            budget.note_use((uses.iter().map(|it| it.private_bytes).sum::<u64>() >> 20) as u32);
            uses.retain(|it| !it.sandbox_id.is_empty());
        }
        let free_mib = budget.free_mib()?;
        let pressure = budget.pressure(free_mib);
        metrics::gauge!("coppice_node_memory_pressure").set(pressure as u8);

        if pressure >= Pressure::Tight {
            node.empty_pools();
        }
        if pressure == Pressure::Critical {
            for id in uses.iter().map(|it| &it.sandbox_id) {
                if self.held.insert(id.clone()) {
                    drop(node.ask(id, |owner| owner.stand_still().boxed()));
                }
            }
        }
        if pressure >= Pressure::High {
            // Well past the line, so that those who remain can grow for a while.
            let wanted_bytes = u64::from(2 * budget.reserve_mib() - free_mib) << 20;
            self.displace(node, &uses, wanted_bytes);
        } else {
            for id in self.held.drain() {
                drop(node.ask(&id, |owner| owner.go_on().boxed()));
            }
        }
        if pressure == Pressure::None && node.admission.has_room() {
            self.wake_one(node);
        }
        self.cpu_ticks = uses.into_iter().map(|it| (it.sandbox_id, it.cpu_ticks)).collect();
        Ok(())
    }

    fn displace(&mut self, node: &Node, uses: &[Use], wanted_bytes: u64) {
        let (leaving, mut staying): (Vec<_>, Vec<_>) =
            uses.iter().partition(|it| self.leaving.contains(&it.sandbox_id));
        let mut freed: u64 = leaving.iter().map(|it| it.private_bytes).sum();
        staying.sort_by_key(|it| {
            let before = self.cpu_ticks.get(&it.sandbox_id).copied().unwrap_or(0);
            let busy = it.cpu_ticks >= before + BUSY_CPU_TICKS;
            (it.private_bytes < WORTH_STORING_BYTES, busy, Reverse(it.private_bytes))
        });
        for Use { sandbox_id: id, private_bytes, .. } in staying {
            if freed >= wanted_bytes {
                break;
            }
            freed += private_bytes;
            self.leaving.insert(id.clone());
            let (id, leaving) = (id.clone(), node.ask(id, |owner| owner.make_room().boxed()));
            self.departures.spawn(async { (id, leaving.await) });
        }
    }

    fn wake_one(&mut self, node: &Node) {
        if self.returns.is_empty()
            && let Some(id) = self.displaced.pop_front()
        {
            let waking = node.ask(&id, |owner| owner.wake_if_asleep().boxed());
            self.returns.spawn(async { (id, waking.await) });
        }
    }

    fn collect(&mut self) {
        while let Some(Ok((id, outcome))) = self.departures.try_join_next() {
            self.leaving.remove(&id);
            match outcome {
                Ok(true) => {
                    metrics::counter!("coppice_displaced_sandboxes_total").increment(1);
                    self.held.remove(&id);
                    self.displaced.retain(|other| *other != id);
                    self.displaced.push_back(id);
                }
                Ok(false) => {}
                Err(error) => {
                    tracing::warn!(sandbox = id, "making room: {}", error.message());
                    self.held.insert(id);
                }
            }
        }
        if let Some(Ok((id, Err(error)))) = self.returns.try_join_next()
            && Reason::of(&error).is_some_and(Reason::is_retryable)
        {
            self.displaced.push_back(id);
        }
    }
}
