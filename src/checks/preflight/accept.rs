//! Accepting a guard by name, which is the only way past it.

use crate::change::Guard;
use crate::checks::{Check, Verdict};
use crate::protocol::run::event::RunOptions;
use crate::protocol::run::goal::Goal;

impl RunOptions {
    /// Adds the guards under `accept:` in the change, if the goal is to apply it. A revert has
    /// different risks, so they do not carry over.
    pub fn add_accepted_guards(&mut self, goal: &Goal) {
        if let Goal::Apply(set) = goal {
            self.accept.extend(set.accepts());
        }
    }

    /// A rollback restores the earlier configuration, so it accepts every guard except encryption:
    /// losing a key would lose the data written since.
    pub fn accepts(&self, guard: Guard) -> bool {
        if self.rolling_back { guard != Guard::Encryption } else { self.accept.contains(&guard) }
    }

    /// Turns a blocking guard into a warning if it is accepted. Otherwise adds how to accept it.
    pub fn apply_accepted_guards(&self, check: Check) -> Check {
        match check.guard.filter(|_| check.blocks()) {
            None => check,
            Some(guard) if self.accepts(guard) => Check {
                verdict: Verdict::Warn,
                summary: format!("{} (accepted)", check.summary),
                next: None,
                ..check
            },
            Some(_) if self.rolling_back => check,
            Some(guard) => {
                let advice = check.next.iter().map(|next| format!("{next} ")).collect::<String>();
                check.next(format!(
                    "{advice}If you mean it, pass --accept {guard} with the change, or name it \
                     under `accept:` in the change or job file."
                ))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::change::Change;
    use crate::checks::CheckId;

    fn verdict(options: &RunOptions, guard: Guard) -> Verdict {
        options.apply_accepted_guards(Check::guard(guard, "")).verdict
    }

    #[test]
    fn accepting_one_check_gets_past_no_other() {
        let options = RunOptions { accept: [Guard::Paths].into(), ..RunOptions::default() };
        assert_eq!(verdict(&options, Guard::Paths), Verdict::Warn);
        assert_eq!(verdict(&options, Guard::Tokens), Verdict::Fail);
        let certain = Check::new(CheckId::Paths, Verdict::Fail, "the file does not exist");
        assert_eq!(options.apply_accepted_guards(certain.clone()), certain);
    }

    #[test]
    fn a_refusal_gives_the_safe_way_first_and_then_how_to_accept_the_guard() {
        let check = RunOptions::default()
            .apply_accepted_guards(Check::guard(Guard::PodGc, "").next("Wait."));
        assert_eq!(
            check.next.unwrap(),
            "Wait. If you mean it, pass --accept pod-gc with the change, or name it under `accept:` \
             in the change or job file."
        );
    }

    #[test]
    fn only_the_encryption_guard_blocks_a_rollback_even_if_the_change_accepted_it() {
        let accept = [Guard::Encryption].into();
        let options = RunOptions { rolling_back: true, accept, ..RunOptions::default() };
        assert_eq!(verdict(&options, Guard::Tokens), Verdict::Warn);
        assert_eq!(verdict(&options, Guard::Encryption), Verdict::Fail);
        assert_eq!(options.apply_accepted_guards(Check::guard(Guard::Encryption, "")).next, None);
    }

    #[test]
    fn what_a_change_accepts_holds_for_each_pass_and_not_for_its_revert() {
        let change: Change = crate::yaml::read(
            "{apiVersion: quorate/v1, kind: Change, name: a, accept: [tokens], \
             passes: [{name: p, edits: [{component: etcd, restart: true}]}]}",
        )
        .unwrap();
        let pass = change.passes().remove(0).change;
        let accepts = |goal| {
            let mut options = RunOptions::default();
            options.add_accepted_guards(&goal);
            options.accepts(Guard::Tokens)
        };
        assert!(accepts(Goal::Apply(pass.clone().into())));
        assert!(!accepts(Goal::Revert { run: String::new(), change: pass.into() }));
    }
}
