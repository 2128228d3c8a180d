//! One group rollout: prepare a sandbox once, fork it, try another patch in each child, and
//! keep the best. `make demo` runs it.

mod screen;
mod task;

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow, ensure};
use coppice_client::{Client, Sandbox, time, v1};
use futures::{TryStreamExt, future::try_join_all};
use screen::step;
use task::{CANDIDATES, Candidate, TESTS, UNPATCHED};

/// Ends the sandboxes even if the demo is killed.
const LIFETIME: Duration = Duration::from_secs(15 * 60);

type Labels = BTreeMap<String, String>;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let client = Client::from_env().await?;
    client.describe().await?.nodes.iter().for_each(screen::hypervisor);

    // Children inherit labels, so this one finds all that the run made, however it ends.
    let run = format!("{}-{}", std::process::id(), time::now());
    let labels = Labels::from([("demo".into(), run)]);
    let began = Instant::now();
    let outcome = tokio::select! {
        outcome = rollout(&client, labels.clone()) => outcome,
        _ = tokio::signal::ctrl_c() => Err(anyhow!("interrupted")),
    };
    let cleaned = step("delete every sandbox", client.delete_labelled(labels)).await;
    let fix = outcome?;
    cleaned?;
    println!("\nDone in {}. The winning patch: return {fix}", screen::time(began.elapsed()));
    Ok(())
}

async fn rollout(client: &Client, labels: Labels) -> Result<&'static str> {
    let options =
        v1::SandboxOptions { timeout: Some(time::span(LIFETIME)), labels, ..<_>::default() };
    let request = v1::CreateRequest { options: Some(options.clone()), ..<_>::default() };
    let parent = step("start a sandbox", client.create_with(request)).await?;
    step("put a Python project in it", task::install(&parent)).await?;
    let (unpatched, passing) = UNPATCHED;
    let failing = format!("run its tests: {} of {TESTS} fail", TESTS - passing);
    step(&failing, task::test(&parent, passing)).await?;
    step("start a server there that runs the tests and keeps their history in memory", async {
        task::start_grader(&parent).await?;
        expect(task::grade(&parent, unpatched, &[]).await?, passing)
    })
    .await?;

    let children: Vec<Sandbox> = step("fork it into 16 children", async {
        let source = Some(v1::fork_request::Source::SandboxId(parent.id().into()));
        let fork = v1::ForkRequest {
            source,
            count: CANDIDATES.len() as u32,
            options: Some(options),
            ..<_>::default()
        };
        client.fork(fork).await?.try_collect().await
    })
    .await?;
    ensure!(children.len() == CANDIDATES.len(), "the fork gave {} children", children.len());

    let episodes = || children.iter().zip(&CANDIDATES);
    let rewards = step("patch and test each child; its server remembers the parent's run", async {
        screen::reward_heading();
        let rewards = try_join_all(episodes().map(|(child, candidate)| episode(child, candidate)));
        rewards.await.inspect(|_| println!())
    })
    .await?;
    let best = episodes().zip(rewards).max_by_key(|&(_, reward)| reward);
    let ((winner, &Candidate { fix, .. }), reward) = best.context("there are no children")?;

    step(&format!("pause the winner, {}", winner.id()), winner.pause()).await?;
    step("resume it", winner.resume()).await?;
    step("its server still remembers both runs", async {
        expect(task::grade(winner, "resumed", &[UNPATCHED, (fix, reward)]).await?, TESTS)
    })
    .await?;
    step("every test passes there in a new Python too", task::test(winner, TESTS)).await?;
    step("the parent saw none of it: one run remembered, the same tests failing", async {
        expect(task::grade(&parent, "afterwards", &[UNPATCHED]).await?, passing)
    })
    .await?;
    Ok(fix)
}

/// The reward is the number of tests that pass.
async fn episode(child: &Sandbox, candidate: &Candidate) -> Result<usize> {
    let began = Instant::now();
    task::apply(child, candidate).await?;
    let passed = task::grade(child, candidate.fix, &[UNPATCHED]).await?;
    expect(passed, candidate.passes).with_context(|| format!("with `{}`", candidate.fix))?;
    screen::reward(child.id(), passed, began.elapsed(), candidate.fix);
    Ok(passed)
}

fn expect(passed: usize, expected: usize) -> Result<()> {
    ensure!(passed == expected, "{passed} tests pass, not {expected}");
    Ok(())
}
