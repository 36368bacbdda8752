#[tokio::main(flavor = "current_thread")]
async fn main() -> std::process::ExitCode {
    consul_redirect::main().await
}
