//! The operator's end of a command. Results go to standard output, once the command has ended.

use std::io;

use async_trait::async_trait;
use futures_util::stream::LocalBoxStream;

#[async_trait(?Send)]
pub trait Terminal: Send + Sync {
    /// Who gave the command.
    fn user(&self) -> String;
    /// Writes to standard error, which may have gone with an SSH connection.
    fn tell(&self, text: &str);
    /// Whether there is a person to answer a question.
    fn is_interactive(&self) -> bool;
    /// Whether standard error can be redrawn.
    fn can_redraw(&self) -> bool;
    async fn read_line(&self) -> Option<String>;
    /// An item for each Ctrl-C or SIGTERM. From this call on, neither ends the process, and nor
    /// does a hang-up.
    fn interrupts(&self) -> io::Result<LocalBoxStream<'static, ()>>;
}
