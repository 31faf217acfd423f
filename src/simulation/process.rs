//! One of quorate's processes: its own tasks, which can be paused or killed together.

use std::cell::RefCell;
use std::fmt::Write;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::Once;
use std::task::Poll;
use std::time::Duration;

use tokio::task::{JoinHandle, LocalSet, spawn_local};
use tokio::time::{Instant, sleep};
use tracing::field::Field;
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};

use crate::adapters::sim::{Port, try_with, with};

thread_local! {
    static RUNNING: RefCell<Option<Port>> = const { RefCell::new(None) };
    static PANICS: RefCell<Vec<String>> = const { RefCell::new(Vec::new()) };
}

/// The result is `None` if it is killed.
pub fn spawn<T: 'static>(
    port: Port,
    main: impl Future<Output = T> + 'static,
) -> JoinHandle<Option<T>> {
    let main = Box::pin(main);
    spawn_local(async move {
        let tasks = LocalSet::new();
        let (mut main, mut pause) = (pin!(tasks.run_until(main)), pin!(sleep(Duration::ZERO)));
        let result = poll_fn(|context| {
            let paused_for = with(|world| {
                let (now, program) = (world.now(), &mut world.programs[port.0]);
                program.waker = Some(context.waker().clone());
                program.is_alive.then(|| program.paused_until.saturating_sub(now))
            });
            match paused_for {
                None => return Poll::Ready(None),
                Some(Duration::ZERO) => {}
                Some(time) => {
                    pause.as_mut().reset(Instant::now() + time);
                    let _ = pause.as_mut().poll(context);
                    return Poll::Pending;
                }
            }
            RUNNING.set(Some(port));
            main.as_mut().poll(context).map(Some)
        })
        .await;
        // Before its tasks are dropped, so that their destructors cannot repair anything.
        with(|world| {
            let was_alive = world.programs[port.0].is_alive;
            world.kill(port.0);
            result.filter(|_| was_alive)
        })
    })
}

/// Has quorate's log go to the world's, and notes panics, which tokio would keep to their task.
pub fn capture_logs() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        let ours = Targets::new().with_target("quorate", LevelFilter::DEBUG);
        tracing::subscriber::set_global_default(
            tracing_subscriber::registry().with(WorldLog.with_filter(ours)),
        )
        .unwrap();
        let report = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            PANICS.with_borrow_mut(|all| all.push(panic.to_string()));
            report(panic);
        }));
    });
    PANICS.take();
}

pub fn panics() -> Vec<String> {
    PANICS.take()
}

struct WorldLog;

impl<S: tracing::Subscriber> Layer<S> for WorldLog {
    fn on_event(&self, event: &tracing::Event, _: Context<S>) {
        let mut text = String::new();
        event.record(&mut |field: &Field, value: &dyn std::fmt::Debug| {
            if field.name() == "message" {
                let _ = write!(text, "{value:?}");
            }
        });
        try_with(|world| {
            let program = &world.programs[RUNNING.with_borrow(|port| *port)?.0];
            let (master, line) = (program.master, format!("{}: {text}", program.name));
            program.is_alive.then(|| world.note(master, line))
        });
    }
}
