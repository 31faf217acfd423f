//! Answers the questions that a command on another master asks of every host.

use std::collections::BTreeMap;
use std::rc::Rc;

use serde_json::json;
use tokio::task::{JoinHandle, spawn_local};

use super::Agent;
use crate::operations::certificates::inventory;
use crate::operations::cis;
use crate::protocol::records::Question;
use crate::protocol::run::event::Fault;

/// By question, the task that answers it.
#[derive(Default)]
pub struct Answers(BTreeMap<String, JoinHandle<()>>);

impl Answers {
    /// The answers to a question that has gone are deleted, in case its command was killed.
    pub fn update(&mut self, agent: &Rc<Agent>, questions: &[Question]) {
        let is_over = |id: &String, task: &mut JoinHandle<()>| {
            task.is_finished() && questions.iter().all(|question| question.id != *id)
        };
        for (id, _) in self.0.extract_if(.., is_over) {
            spawn_local(delete(agent.clone(), id));
        }
        for question in questions {
            let (agent, own) = (agent.clone(), question.clone());
            let answer = async move {
                if let Err(fault) = answer(&agent, &own).await {
                    tracing::warn!("cannot answer a question on {}: {}", own.topic, fault.message);
                }
            };
            self.0.entry(question.id.clone()).or_insert_with(|| spawn_local(answer));
        }
    }
}

async fn answer(agent: &Agent, Question { id, topic }: &Question) -> Result<(), Fault> {
    let master = agent.master()?;
    let report = match topic.as_str() {
        cis::TOPIC => json!(cis::inspect(&master).await.map_err(|fault| fault.message)),
        inventory::TOPIC => json!(Ok::<_, String>(inventory::inspect(&master).await)),
        _ => return Ok(()),
    };
    Ok(master.state_store().await?.put_payload(id, &master.settings.node, &report).await?)
}

async fn delete(agent: Rc<Agent>, id: String) -> Result<(), Fault> {
    agent.master()?.state_store().await?.delete_payloads(&id).await;
    Ok(())
}
